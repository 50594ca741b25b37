# docker compose up --detach    The console is on port 8000, and Grafana on 3000.
#   --profile tap               also reads the interface that oddflow.env names
#   --profile gpu               also scores on a GPU
#
# Your settings go in oddflow.env, as ODDFLOW_* variables. See docs/deploying.md.
name: oddflow

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  logging:
    driver: local

x-environment: &environment
  ODDFLOW_REDIS_FILE: /secrets/redis_url
  ODDFLOW_TOKEN_FILE: /secrets/token

x-role: &role
  <<: *confined
  image: oddflow:cpu
  pull_policy: never
  env_file:
    - path: oddflow.env
      required: false
  volumes:
    - secrets:/secrets:ro
    - redis-socket:/run/redis:ro
  tmpfs: [/tmp]
  stop_grace_period: 1m
  depends_on:
    redis:
      condition: service_healthy

x-after-setup: &after-setup
  setup:
    condition: service_completed_successfully

services:
  # Builds the image, and makes the secrets on the first start. Each is for its users' eyes only.
  setup:
    <<: *confined
    image: oddflow:cpu
    pull_policy: never
    build:
      context: .
      target: cpu
    command:
      - secrets
      - /secrets
      - --redis-at=unix:///run/redis/redis.sock
      - --owner=token=10001:65534
      - --owner=redis_url=10001:10001
      - --owner=redis.conf=999:999
      - --owner=grafana_password=472:472
    user: "0:0"
    cap_add: [CHOWN]
    network_mode: none
    volumes:
      - secrets:/secrets
    tmpfs: [/tmp]
    restart: "no"
    healthcheck:
      disable: true

  # On a socket, which the tap can reach too. It holds packets, so it saves nothing to disk.
  redis:
    <<: *confined
    image: redis:7.4
    command: >-
      redis-server /secrets/redis.conf
      --port 0 --unixsocket /run/redis/redis.sock --unixsocketperm 666
      --save "" --maxmemory 2gb --maxmemory-policy noeviction
    user: "999:999"
    mem_limit: 3g
    network_mode: none
    volumes:
      - secrets:/secrets:ro
      - redis-socket:/run/redis
    healthcheck:
      test: [CMD, redis-cli, -s, /run/redis/redis.sock, ping]
      interval: 5s
    depends_on: *after-setup

  gateway:
    <<: *role
    command: [gateway]
    mem_limit: 6g # with room for training
    environment:
      <<: *environment
      TMPDIR: /var/lib/oddflow # large uploads wait on disk, not in memory
    volumes:
      - secrets:/secrets:ro
      - redis-socket:/run/redis:ro
      - state:/var/lib/oddflow
    ports: ["127.0.0.1:8000:8000"]

  worker: &worker
    <<: *role
    command: [worker]
    mem_limit: 3g
    environment:
      <<: *environment
      ODDFLOW_METRICS_PORT: "9810"
    networks:
      default:
        aliases: [workers] # Prometheus looks this up, and gets every replica

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    image: oddflow:cuda
    build:
      context: .
      target: cuda
    command: [worker, --device=cuda]
    mem_limit: 8g
    tmpfs: ["/tmp:exec"] # Triton loads the launcher that it compiles there
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  tap:
    <<: *role
    profiles: [tap]
    entrypoint: [oddflow-tap]
    command: [capture]
    mem_limit: 2g
    user: "0:0" # until oddflow-tap gives that up
    cap_add: [NET_RAW, SETUID, SETGID]
    network_mode: host
    # Its metrics are on the host's address on Docker's bridge, and not on the host's networks.
    extra_hosts: &docker-host ["docker-host:host-gateway"]
    environment:
      <<: *environment
      ODDFLOW_HOST: docker-host
      ODDFLOW_METRICS_PORT: "9810"

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=30d
      - --web.listen-address=0.0.0.0:9090
    user: "65534:65534"
    extra_hosts: *docker-host
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - secrets:/secrets:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
    depends_on: *after-setup

  grafana:
    <<: *confined
    image: grafana/grafana:12.3.0
    user: "472:472"
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /secrets/grafana_password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/detection.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
    volumes:
      - ./deploy/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - secrets:/secrets:ro
      - grafana:/var/lib/grafana
    tmpfs: [/tmp]
    ports: ["127.0.0.1:3000:3000"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      start_period: 1m
    depends_on: *after-setup

volumes:
  secrets:
  state:
  prometheus:
  grafana:
  redis-socket:
    driver_opts:
      type: tmpfs
      device: tmpfs
      o: uid=999,gid=10001,mode=0750,size=64k
