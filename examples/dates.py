"""The task of dates.yaml: write a date in ISO form, and nothing else. To write its files: python examples/dates.py"""

import csv
import random
from datetime import date, timedelta
from pathlib import Path

ORDINALS = """first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth
fifteenth sixteenth seventeenth eighteenth nineteenth twentieth""".split()  # noqa: SIM905
ORDINALS += [f"twenty-{unit}" for unit in ORDINALS[:9]] + ["thirtieth", "thirty-first"]
MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905


def exact(completion: str, answer: str) -> float:
    return float(completion.strip() == answer)


def row(day: date, rng: random.Random) -> dict[str, str]:
    ordinal = ORDINALS[day.day - 1]
    month = MONTHS[day.month - 1]
    spelt = rng.choice([f"the {ordinal} of {month}", f"{month} the {ordinal}", f"{day.day} {month[:3]}"])
    return {"date": f"{spelt} {day.year}", "answer": day.isoformat()}


if __name__ == "__main__":
    rng = random.Random(0)
    rows = [row(date(1950, 1, 1) + timedelta(days), rng) for days in rng.sample(range(27_000), 400)]
    for name, some in (("worked", rows[:24]), ("prompts", rows)):
        with open(Path(__file__).parent / "dates" / f"{name}.csv", "w", newline="") as file:
            writer = csv.DictWriter(file, ["date", "answer"], lineterminator="\n")
            writer.writeheader()
            writer.writerows(some)
