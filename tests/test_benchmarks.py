"""The manual's calculated figures are what its scripts give. They come from counts, so no clock is read."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")


def printed(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT / "benchmarks", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def figures(table, label):
    cells = re.search(rf"^\| {re.escape(label)} \|(.*)\|$", table, re.MULTILINE)[1].split("|")
    return [float(cell.split()[0].replace(",", "")) for cell in cells]


def test_the_price_of_a_step():
    label = "Qwen3-4B; 250, 1,024"
    _, rollout, _, update, *_ = figures(printed("roofline.py", "--models", "Qwen3-4B"), label)
    documented = figures(PAGE, label)
    assert (rollout, update) == pytest.approx((documented[0], documented[-1]), rel=0.1)


def test_the_longest_sequence():
    table = printed("-c", "import context; context.calculate()")
    longest = [figures(table, label)[1] for label in ("update", "update, with offloading")]
    documented = re.search(r"one sequence of ([\d,]+) tokens, or ([\d,]+) with offloading", PAGE).groups()
    assert longest == pytest.approx([int(count.replace(",", "")) for count in documented], rel=0.1)
