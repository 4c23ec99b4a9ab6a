"""The transform of the example pipeline `questions`."""


def tidy(row: dict) -> dict | None:
    """Return `row` with runs of whitespace collapsed, or None to drop it if its question is blank."""
    question = " ".join(row["question"].split())
    return {**row, "question": question} if question else None
