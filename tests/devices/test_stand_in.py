import subprocess
import sys
from pathlib import Path


def test_every_task_trains_on_a_stand_in_device(pytestconfig):
    tests = Path(__file__).with_name("on_stand_in.py")
    command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", tests]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout
