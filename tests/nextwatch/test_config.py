import pytest

from nextwatch import Config


@pytest.mark.parametrize(
    ("given", "names"), [("a:9092", ["a:9092"]), ("[::1]:9092", ["[::1]:9092"]), ('["a", "b"]', ["a", "b"]), ("[]", [])]
)
def test_the_environment_gives_one_name_or_a_list(monkeypatch, given, names):
    for variable in ("KAFKA__BROKERS", "KAFKA__SCHEMA_REGISTRY", "SERVING__HIDE_AFTER", "SOURCES__LOG__FILES"):
        monkeypatch.setenv(f"NEXTWATCH_{variable}", given)
    config = Config()
    assert config.kafka.brokers == config.kafka.schema_registry == config.serving.hide_after == names
    assert config.sources["log"].files == names
