"""A short run of crash.py."""

import crash


def test_every_operator_and_file_sink_survives_kills(tmp_path):
    assert crash.files(tmp_path, seed=1, kills=30).midway


def test_kafka_to_kafka_survives_kills(tmp_path, kafka):
    assert crash.kafka(tmp_path, seed=1, kills=10, broker=kafka).midway


def test_postgresql_survives_kills_and_restarts(tmp_path, postgres):
    assert crash.postgres(tmp_path, seed=1, kills=10, database=postgres).midway


def test_a_webhook_survives_kills(tmp_path):
    assert crash.webhook(tmp_path, seed=1, kills=8).midway


def test_state_fed_by_connections_survives_kills(tmp_path):
    assert crash.connections(tmp_path, seed=1, kills=6).midway


def test_a_server_under_writes_survives_kills(tmp_path):
    assert crash.server(tmp_path, seed=2, kills=15).midway


def test_a_cluster_survives_kills_and_changes_its_size(tmp_path, kafka):
    assert crash.files(tmp_path / "files", seed=3, kills=10, nodes=(2, 3, 1)).midway
    assert crash.kafka(tmp_path / "kafka", seed=3, kills=4, broker=kafka, nodes=(3, 2)).midway
    assert crash.server(tmp_path / "server", seed=3, kills=5, nodes=(2, 3, 1)).midway
