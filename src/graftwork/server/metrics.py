"""What `/metrics` reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"graftwork_{name}", meaning, registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"graftwork_{name}", meaning, labels, registry=registry)

        self.responses = counter("responses", "HTTP responses", "route", "status")
        self.tokens = counter("tokens", "Tokens that were prompts, sampled, scored or trained on", "kind")
        self.seconds = counter("busy_seconds", "Time that the model spent", "work")
        self.queued = gauge("queued_calls", "Calls that are waiting or running")
        self.adapters = gauge("adapters", "Adapters in memory")
        self.sessions = gauge("sessions", "Open Tinker sessions")
        self.cached = gauge("cached_tokens", "Slots of the key/value cache that are in use")
        self.shared = Histogram(
            "graftwork_batch_adapters",
            "Adapters in one pass",
            ["work"],
            buckets=(1, 2, 4, 8, 16, 32),
            registry=registry,
        )
