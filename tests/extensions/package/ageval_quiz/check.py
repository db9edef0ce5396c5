from ageval.extensions import Check, Evidence, Verdict


class AtMostWords(Check):
    """Passes if the answer has no more than `limit` words."""

    shorthand = "limit"
    limit: int

    def grade(self, evidence: Evidence) -> Verdict:
        count = len(evidence.answer.split())
        return Verdict(count <= self.limit, expected=f"at most {self.limit} words", actual=f"{count} words")
