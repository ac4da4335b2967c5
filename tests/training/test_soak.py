import subprocess
import sys


def test_a_run_that_is_killed_again_and_again_ends_as_the_unbroken_one(text, pytestconfig):
    command = [sys.executable, "-m", "scripts.soak", str(text), "--kills", "4"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "equal the unbroken run's" in result.stdout
    assert "Killed 0" not in result.stdout
