"""Peak memory of `foveal run-batch` over 500 and 5,000 distinct rows. Linux only; needs the dev extra.

python benchmarks/batch_memory.py
"""

import base64
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.checkpoints import save_idefics3
from tests.support.media_fixtures import image_bytes, noise

COUNTS = (500, 5000)
TOLERANCE = 0.10
# A few dozen rows fill these, so that both jobs run with full caches.
SMALL_CACHES = ["--kv-cache-memory-bytes", "2000000", "--mm-processor-cache-gb", "0.001"]
# Unlike `ru_maxrss`, VmHWM does not inherit the parent's peak.
COMMAND = (
    "import atexit; from foveal.cli.main import main;"
    "atexit.register(lambda: print(open('/proc/self/status').read())); main()"
)


def save_requests(path: Path, count: int) -> list[str | Path]:
    with path.open("w") as file:
        for index in range(count):
            url = "data:image/png;base64," + base64.b64encode(image_bytes(noise(96, 64, index))).decode()
            content = [{"type": "image_url", "image_url": url}, {"type": "text", "text": f"What is {index}?"}]
            body = {"messages": [{"role": "user", "content": content}], "max_tokens": 8}
            print(
                json.dumps({"custom_id": str(index), "url": "/v1/chat/completions", "body": body}), file=file
            )
    return ["-i", path]


def save_pictures(path: Path, count: int) -> list[str | Path]:
    path.mkdir()
    for index in range(count):
        (path / f"{index}.png").write_bytes(image_bytes(noise(96, 64, index)))
    return ["-i", path, "--prompt", "What is this?", "--max-tokens", "8"]


def peak_mib(flags: list[str | Path], output: Path, count: int) -> float:
    command = [sys.executable, "-c", COMMAND, "run-batch", "-o", output, *flags, *SMALL_CACHES]
    status = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    with output.open() as file:
        if (answered := sum(json.loads(line)["error"] is None for line in file)) != count:
            sys.exit(f"Only {answered} of {count} rows were answered.")
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def main() -> None:
    growths = []
    with tempfile.TemporaryDirectory() as folder:
        model = save_idefics3(Path(folder, "model"))
        for kind, save in (("requests", save_requests), ("folder", save_pictures)):
            few, many = (
                peak_mib(
                    [*save(Path(folder, f"{kind}{n}"), n), "-m", model], Path(folder, f"{kind}{n}.out"), n
                )
                for n in COUNTS
            )
            growths.append(many / few - 1)
            print(
                f"{kind}: {few:.1f} MiB for {COUNTS[0]} rows, {many:.1f} for {COUNTS[1]}: {growths[-1]:+.1%}"
            )
    if max(growths) > TOLERANCE:
        sys.exit(f"Memory grew by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
