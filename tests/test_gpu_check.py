import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parent.parent / "benchmarks/gpu_check.py"


def test_the_gpu_check_runs_at_toy_size():
    done = subprocess.run([sys.executable, SCRIPT, "--toy", "--no-tests"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines() if "GB |" in line]
    assert [side for _, side, *_ in rows] == ["graftwork", "transformers + PEFT"] * 3 + ["graftwork"] * 2
    gaps = [float(row[-1].split("/")[0]) for row in rows if row[1] == "graftwork"]
    assert max(gaps) < (1e-4 if "CPU" in done.stdout else 0.5)
