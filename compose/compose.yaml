# One Kafka broker and the daemon, for development. Both ports are published on loopback only.
#
#   docker compose -f compose/compose.yaml up --wait          # or `up --wait kafka` for Kafka alone
#   logmem remember "Prefers window seats" --log kafka://127.0.0.1:9092/agent-memory
name: logmem

services:
  kafka:
    image: apache/kafka:4.2.1
    restart: unless-stopped
    ports:
      - 127.0.0.1:9092:9092
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes:
      - log:/var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 10s
      timeout: 15s
      retries: 12

  daemon:
    build:
      context: ..
    restart: unless-stopped
    depends_on:
      kafka:
        condition: service_healthy
    ports:
      - 127.0.0.1:9477:9477
    environment:
      LOGMEM_LOG: kafka://kafka:19092/agent-memory
    volumes:
      - projection:/data
    stop_grace_period: 40s

volumes:
  log:
  projection:
