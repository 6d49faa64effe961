# A simulated site, Kafka, the trainer and the server:
#   docker compose -f docker/compose.yaml up --build
# Then open http://localhost:8000. `down --volumes` removes the events and the model.
name: nextwatch

x-nextwatch: &nextwatch
  build:
    context: ..
    dockerfile: docker/Dockerfile
  read_only: true
  tmpfs: ["/tmp"]

services:
  kafka:
    image: apache/kafka:4.1.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_NUM_PARTITIONS: 4
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
    volumes: ["events:/var/lib/kafka/data"]
    healthcheck:
      test: ["CMD", "/opt/kafka/bin/kafka-topics.sh", "--bootstrap-server", "localhost:9092", "--list"]
      interval: 10s
      retries: 12

  # It sends its day once: a second time, every event would be too late.
  producer:
    <<: *nextwatch
    depends_on:
      kafka: { condition: service_healthy }
    entrypoint: ["sh", "-c"]
    command:
      - >-
        test -e day.parquet ||
        (nextwatch simulate -o day.parquet --events 2000000 &&
        nextwatch produce day.parquet --brokers kafka:9092 --topic events --speed 50)
    volumes: ["model:/data"]

  trainer:
    <<: *nextwatch
    command: ["run", "-m", "model", "--brokers", "kafka:9092", "--topic", "events"]
    volumes: ["model:/data"]
    restart: unless-stopped
    stop_grace_period: 5m  # A large model's last checkpoint can take longer than 20 s.
    healthcheck:
      test: ["CMD", "python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/healthz')"]
      start_period: 2m

  # The port is published on this machine's loopback alone. Before you publish it further, set NEXTWATCH_SERVING__TOKEN.
  server:
    <<: *nextwatch
    command: ["serve", "-m", "model", "--host", "0.0.0.0", "--no-token"]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["model:/data:ro"]
    restart: unless-stopped
    healthcheck:
      test: ["CMD", "python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"]
      start_period: 2m

volumes:
  events:
  model:
