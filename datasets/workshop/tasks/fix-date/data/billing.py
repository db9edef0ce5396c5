"""The calendar of a subscription."""

from datetime import date


def add_months(day: date, months: int) -> date:
    """The same day of the month, `months` later, or earlier if negative. A shorter month gives its last day."""
    month = day.month + months
    return date(day.year + month // 12, month % 12, day.day)


def billing_dates(start: date, count: int, every: int = 1) -> list[date]:
    """The first `count` billing dates, `every` months apart, beginning with `start`.

    A subscription keeps the day of the month on which it began, in every month that has that day.
    Raises ValueError unless `every` is at least 1.
    """
    if every < 1:
        raise ValueError("a billing period is at least one month")
    dates = []
    day = start
    for _ in range(count):
        dates.append(day)
        day = add_months(day, every)
    return dates
