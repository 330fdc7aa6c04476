"""A fake `confluent_kafka` module for openlineage-python's Kafka transport."""

import json

from tests.spec import validate_events


class FakeKafka:
    """With `is_down`, messages stay in the producer's buffer. With `error`, the delivery callback gets that error."""

    def __init__(self):
        self.records = []
        self.is_down = False
        self.error = None

    @property
    def events(self):
        return validate_events(event for _, _, event in self.records)

    def Producer(self, config):
        assert config["bootstrap.servers"]
        return _FakeProducer(self)


class _FakeProducer:
    def __init__(self, cluster):
        self.cluster = cluster
        self.buffer = []

    def produce(self, topic, key, value, on_delivery):
        self.buffer.append(((topic, key, json.loads(value)), on_delivery))

    def flush(self, timeout):
        assert timeout >= 0, "a negative timeout blocks forever if the cluster is down"
        while self.buffer and not self.cluster.is_down:
            record, on_delivery = self.buffer.pop(0)
            if not self.cluster.error:
                self.cluster.records.append(record)
            on_delivery(self.cluster.error, record)
        return len(self.buffer)
