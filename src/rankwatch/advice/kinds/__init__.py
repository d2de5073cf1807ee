"""The kinds of advice. Each file defines `advise(evidence) -> Proposal | None`, and the kind is named after it."""
