"""The manual's code runs, and what it quotes is true."""

import re

import jax
import jax.numpy as jnp
import pytest
from checks import ROOT, output_of

import jaxconv

PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.needs("frameworks")] * ("import keras" in text))
        for name, text in sorted(PAGES.items())
        if "```py" in text
    ],
)
def test_a_pages_code_runs_in_a_new_process(name, tmp_path):
    source = "\n".join(re.findall(r"```py(?:thon)?\n(.*?)```", PAGES[name], re.DOTALL))
    assert "assert " in source
    output_of("-c", source, KERAS_HOME=str(tmp_path))


def test_the_reference_has_every_public_name():
    listed = set(re.findall(r"^::: jaxconv\.(\w+)$", PAGES["api.md"], re.MULTILINE))
    assert listed == {*jaxconv.__all__, "linen", "nnx"}


@pytest.mark.parametrize(
    "transformed",
    [lambda f, x: jax.jvp(f, (x,), (x,)), lambda f, x: jax.linear_transpose(f, x)(x)],
    ids=["jvp", "linear_transpose"],
)
def test_a_search_for_jaxs_message_finds_the_remedy(transformed):
    with pytest.raises((TypeError, NotImplementedError)) as caught:
        transformed(lambda x: jaxconv.conv(x, jnp.ones((3, 1, 1))), jnp.ones((4, 1)))
    assert str(caught.value).splitlines()[0] in PAGES["switching.md"]
