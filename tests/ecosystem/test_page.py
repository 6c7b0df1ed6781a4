import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def unindented(code):
    return "\n".join(line.strip() for line in code.splitlines())


def test_the_code_on_the_page_is_that_of_the_examples():
    blocks = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs" / "ecosystem.md").read_text(), re.DOTALL | re.MULTILINE)
    for block, name in zip(blocks, ["reasoning_gym", "openenv", "verifiers"], strict=True):
        assert unindented(block) in unindented((ROOT / "examples" / f"{name}_task.py").read_text())
