# The alert rules and the dashboard expect these two job names. The label `site` ties servers to their trainer.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: nextwatch-trainer
    static_configs:
      - targets: ["trainer:9464"]
        labels: { site: main }

  - job_name: nextwatch-server
    authorization:
      credentials_file: token  # It holds serving.token. Leave `authorization` out if the servers have none.
    static_configs:
      - targets: ["server:8000"]
        labels: { site: main }
