"""A real PostgreSQL with pgvector, on a Unix socket in a temporary folder."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness.broker import Unavailable


def find_programs():
    """The folder of the server's programs: on the PATH, or where Debian puts them."""
    for folder in map(Path, [*os.get_exec_path(), *Path("/usr/lib/postgresql").glob("*/bin")]):
        if (folder / "postgres").exists() and (folder / "pg_config").exists():
            shared = subprocess.check_output([folder / "pg_config", "--sharedir"], text=True).strip()
            if Path(shared, "extension/vector.control").exists():
                return folder
    raise Unavailable("this test needs PostgreSQL with pgvector")


@contextlib.contextmanager
def database(programs):
    """Gives a function that runs a psql script, and returns the lines that it prints."""
    with tempfile.TemporaryDirectory() as folder:
        user = "nobody" if os.geteuid() == 0 else None  # The server refuses to run as root.
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments, script=""):
            command = [programs / program, *arguments]
            done = subprocess.run(command, input=script, capture_output=True, text=True, user=user, cwd=folder)
            assert done.returncode == 0, done.stderr
            return done.stdout.splitlines()

        run("initdb", "--no-sync", "--no-locale", "--encoding=UTF8", "--auth=trust", "--username=test", "data")
        run("pg_ctl", "start", "-D", "data", "-l", "log", "-o", f"-k {folder} -c listen_addresses='' -c fsync=off")
        try:
            options = "-XAtq", "-v", "ON_ERROR_STOP=1", "-h", folder, "-U", "test", "postgres"
            yield lambda script: run("psql", *options, script=script)
        finally:
            run("pg_ctl", "stop", "-D", "data", "-m", "immediate")
