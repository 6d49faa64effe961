from nextwatch.cli import main

main()
