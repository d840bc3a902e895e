"""Installs jaxconv into a clean environment outside the checkout, and trains with it there.

Each argument is anything that pip installs: a wheel, an sdist, or a `git+file://` URL.
"""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

TRIAL = """
import importlib.metadata, re, sys
import jax, jax.numpy as jnp
import jaxconv

files = [str(each) for each in importlib.metadata.files("jaxconv")]
assert jaxconv.__file__.startswith(sys.prefix), jaxconv.__file__
assert "jaxconv/py.typed" in files, "py.typed is missing"
strays = [each for each in files if not each.startswith(("jaxconv", "_jaxconv/"))]
strays += [each for each in files if re.search("(?<![a-z])(conf)?test|emulator", each)]
assert not strays, f"these do not belong in the package: {strays}"
jax.config.update("jax_num_cpu_devices", 2)  # refused if the import had started a back end

x, wanted = (jax.random.normal(jax.random.key(0), s) for s in [(4, 12, 12, 8), (3, 3, 8, 8)])
y = jax.lax.conv_general_dilated(x, wanted, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))

@jax.jit
def step(w):
    loss, gradient = jax.value_and_grad(lambda w: jnp.mean((jaxconv.conv(x, w) - y) ** 2))(w)
    return loss, w - 2 * gradient

w = jnp.zeros_like(wanted)
assert "jaxconv_wgrad" in step.lower(w).as_text()
for _ in range(50):
    loss, w = step(w)
assert loss < 1e-3, loss
print(f"jaxconv {jaxconv.__version__} on JAX {jax.__version__} trained to a loss of {loss:.1e}")
"""


def check(source: str) -> None:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as folder:
        venv.create(Path(folder, "venv"), with_pip=True)
        python = Path(folder, "venv", "bin", "python")
        for arguments in (
            ["-m", "pip", "install", "--quiet", "--no-compile", source],
            ["-c", TRIAL],
        ):
            if subprocess.call([python, *arguments], cwd=folder, env=environment):
                sys.exit(f"{source} does not install and train")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for argument in sys.argv[1:]:
        print(argument, flush=True)
        check(argument if "://" in argument else str(Path(argument).resolve()))
