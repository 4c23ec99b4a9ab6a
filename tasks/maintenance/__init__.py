"""Operations on a published dataset: delete, compact, verify and repair."""
