"""Times whole processes on small and 1 GiB files, beside the scripts that they replace. Needs GNU time and 9 GB."""

import os
import shlex
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import softmaxkit as sk

PYTHON = "python -c 'import numpy as np; {}'"
IN_PLACE = 'x = np.load("x.npy"); x -= x.max(-1)[:, None]; np.exp(x, out=x); x /= x.sum(-1)[:, None]'
ALLCLOSE = 'np.testing.assert_allclose(np.load("y.npy"), {}, 1e-4, 1e-9)'
SMALL = {
    "small: SciPy script": PYTHON.format('import scipy.special as s; np.save("o", s.softmax(np.load("s.npy"), -1))'),
    "small: run": "softmaxkit run s.npy -o o.npy",
    "small: run, cold cache": "env SOFTMAXKIT_CACHE={fresh} softmaxkit run s.npy -o o.npy",
    "small: run, masked": "softmaxkit run s.npy -o o.npy --mask m.npy --causal --scale 0.125",
    "small: run, masked, cold cache": "env SOFTMAXKIT_CACHE={fresh} softmaxkit run s.npy -o o.npy"
    " --mask m.npy --causal --scale 0.125",
}
RUN, RAW = "softmaxkit run -o o.npy", "x.npy@f32"
LARGE = {
    "cp": "cp x.npy o.npy",
    "PyTorch script": PYTHON.format('import torch; np.save("o", torch.from_numpy(np.load("x.npy")).softmax(-1))'),
    "NumPy script, in place": PYTHON.format(f'{IN_PLACE}; np.save("o", x)'),
    "run": f"{RUN} x.npy",
    "run, axis 0": f"{RUN} x.npy --axis 0",
    "run, axis 0 of [1024,262144]": f"{RUN} {RAW},1024,-1 --axis 0",
    "run, axis 0 of [4194304,64]": f"{RUN} {RAW},-1,64 --axis 0",
    "run, one row": f"{RUN} x.npy --axis 0,1",
    "run, Fortran order": f"{RUN} f.npy",
    "run, Fortran order, axis 0": f"{RUN} f.npy --axis 0",
    "run, nchw16c": f"{RUN} {RAW},16,4,512,512,16 --layout nchw16c --channels 61 --axis 1",
    "run, c4nhw4": f"{RUN} {RAW},16,16,512,512,4 --layout c4nhw4 --channels 61 --axis 1",
    "info --stats": "softmaxkit info x.npy --stats",
    "NumPy check script": PYTHON.format(f"{IN_PLACE}; {ALLCLOSE.format('x')}"),
    "check": "softmaxkit check x.npy y.npy",
    "check, failing, with diagnosis": "softmaxkit check x.npy y.npy --scale 0.5",
    "NumPy diff script": PYTHON.format(ALLCLOSE.format('np.load("z.npy")')),
    "diff": "softmaxkit diff y.npy z.npy",
    "diff --as probabilities": "softmaxkit diff y.npy z.npy --as probabilities",
    "diff --as logits": "softmaxkit diff x.npy x.npy --as logits",
    "batch, 2,000 small checks": "softmaxkit batch jobs.txt",
}


def make_files():
    random = np.random.default_rng(0)
    x = random.standard_normal((65536, 4096), np.float32) * 4
    tensors = {"x": x, "f": np.asfortranarray(x), "y": sk.softmax(x), "z": sk.softmax(x, backend="torch")}
    tensors |= {"s": x[:128, :128].copy(), "m": np.arange(128) < 100}
    for job in range(2000):
        tensors[f"x{job}"] = x[:8, : random.integers(16, 256)].copy()
        tensors[f"y{job}"] = sk.softmax(tensors[f"x{job}"])
    for name, tensor in tensors.items():
        np.save(name, tensor)
    Path("jobs.txt").write_text("".join(f"check x{job}.npy y{job}.npy\n" for job in range(2000)))
    os.sync()


def measure(command):
    """Seconds, and the peak of resident memory in MB."""
    Path("o.npy").unlink(missing_ok=True)
    words = shlex.split(command.replace("{fresh}", tempfile.mkdtemp(dir=".")))
    start = time.perf_counter()
    done = subprocess.run(["time", "-f", "%M", *words], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    seconds = time.perf_counter() - start
    assert done.returncode == ("--scale 0.5" in command), done.stderr
    return seconds, int(done.stderr.split()[-1]) / 1000


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        make_files()
        print("| job | seconds | MB |\n|---|---|---|")
        for commands, repeats in ((SMALL, 21), (LARGE, 5)):
            for name, command in commands.items():
                seconds, peak = min(measure(command) for _ in range(repeats))
                print(f"| {name} | {seconds:.2f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
