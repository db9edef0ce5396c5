from datetime import date

import pytest
from billing import add_months, billing_dates


def written(*days):
    """By `date`'s own method, so that an object which claims to equal everything gets nowhere."""
    return " ".join(date.isoformat(day) for day in days)


def test_an_ordinary_day_is_kept():
    assert written(add_months(date(2025, 5, 20), 2)) == "2025-07-20"


def test_a_shorter_month_gives_its_last_day():
    assert written(add_months(date(2025, 1, 31), 1), add_months(date(2025, 3, 31), 1)) == "2025-02-28 2025-04-30"


@pytest.mark.parametrize(("year", "last"), [(2024, 29), (2100, 28), (2000, 29)])
def test_february_follows_the_leap_years(year, last):
    assert written(add_months(date(year, 1, 30), 1)) == f"{year}-02-{last}"


def test_december_and_the_new_year():
    later = [add_months(date(2025, 11, 5), months) for months in (1, 2, 13)]
    assert written(*later) == "2025-12-05 2026-01-05 2026-12-05"


def test_going_back():
    earlier = [add_months(date(2025, 3, 31), months) for months in (-1, -3, -15)]
    assert written(*earlier) == "2025-02-28 2024-12-31 2023-12-31"


def test_the_billing_day_returns_after_a_short_month():
    assert written(*billing_dates(date(2025, 1, 31), 4)) == "2025-01-31 2025-02-28 2025-03-31 2025-04-30"


def test_a_yearly_plan_from_a_leap_day():
    assert written(*billing_dates(date(2024, 2, 29), 5, every=12)[3:]) == "2027-02-28 2028-02-29"


def test_a_period_of_no_months_is_still_refused():
    with pytest.raises(ValueError):  # noqa: PT011 - the task does not fix the wording
        billing_dates(date(2025, 1, 1), 3, every=0)
