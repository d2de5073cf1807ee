"""Looks up samples in the text of a scrape."""


class Metrics:
    def __init__(self, text):
        from prometheus_client.parser import text_string_to_metric_families

        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def all(self, name, /, **labels):
        wanted = {label: str(value) for label, value in labels.items()}
        return [s for s in self.samples if s.name == f"rankwatch_{name}" and wanted.items() <= s.labels.items()]

    def get(self, name, /, **labels):
        found = self.all(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None
