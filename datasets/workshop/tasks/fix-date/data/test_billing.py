from datetime import date

from billing import add_months, billing_dates


def test_a_month_later():
    assert add_months(date(2025, 3, 15), 1) == date(2025, 4, 15)


def test_a_quarterly_plan():
    assert billing_dates(date(2025, 1, 10), 2, every=3) == [date(2025, 1, 10), date(2025, 4, 10)]
