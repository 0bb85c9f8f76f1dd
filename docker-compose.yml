# A pool on one machine. docs/pool.md has the steps. For GPUs, add docker-compose.gpu.yml.
name: loraworks

x-service: &service
  init: true
  restart: unless-stopped
  environment: &environment
    LORAWORKS_DATABASE_URL: postgresql://loraworks:${POSTGRES_PASSWORD:?put POSTGRES_PASSWORD in .env, as docs/pool.md shows}@postgres/loraworks
    LORAWORKS_BROKER_URL: redis://:${REDIS_PASSWORD:?put REDIS_PASSWORD in .env, as docs/pool.md shows}@redis/0
    LORAWORKS_STORAGE_URL: ${LORAWORKS_STORAGE_URL:-/storage}
    # A variable with no value is passed on from .env or the shell, if it is set there.
    LORAWORKS_LEASE_SECONDS:
    LORAWORKS_MAX_CRASHES:
    LORAWORKS_HANG_SECONDS:
    LORAWORKS_POLL_SECONDS:
    LORAWORKS_SPARE_TRAINER:
    LORAWORKS_MAX_CACHE_BYTES:
    LORAWORKS_LOG_FORMAT:
    LORAWORKS_REMOTE_CODE_MODELS:
    LORAWORKS_GRADERS:
    LORAWORKS_JUDGE_URL:
    LORAWORKS_JUDGE_MODELS:
    LORAWORKS_JUDGE_API_KEY:
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_SESSION_TOKEN:
    AWS_DEFAULT_REGION:
    AWS_REGION:
    AWS_ENDPOINT_URL:
    AWS_ENDPOINT_URL_S3:
    AWS_REQUEST_CHECKSUM_CALCULATION:
    AWS_RESPONSE_CHECKSUM_VALIDATION:
    AWS_EC2_METADATA_DISABLED:
    HF_TOKEN:
    HF_ENDPOINT:
    HF_HUB_OFFLINE:
    HF_DATASETS_OFFLINE:
    TRANSFORMERS_OFFLINE:
    HF_HUB_DOWNLOAD_TIMEOUT:
    HF_HUB_ETAG_TIMEOUT:
    HF_HUB_DISABLE_XET:
    HF_HUB_DISABLE_TELEMETRY:
    HF_XET_HIGH_PERFORMANCE:
    DO_NOT_TRACK:
    CUDA_VISIBLE_DEVICES:
    OMP_NUM_THREADS:
    PYTORCH_ALLOC_CONF:
    PYTORCH_CUDA_ALLOC_CONF:
  volumes:
    - storage:/storage
    - models:/models
    - ./data:/data:ro
  depends_on:
    migrate: { condition: service_completed_successfully }
    redis: { condition: service_healthy }

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    command: [postgres, -c, max_connections=300]
    environment:
      POSTGRES_USER: loraworks
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, since the server that sets a new database up listens on a socket only.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, loraworks]
      interval: 3s
      retries: 20

  redis:
    image: redis:7
    restart: unless-stopped
    # It holds nothing that matters, so it keeps nothing.
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?}
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 3s
      retries: 20

  migrate:
    build: { context: ., dockerfile: Dockerfile.api }
    command: [migrate]
    environment: *environment
    depends_on:
      postgres: { condition: service_healthy }

  api:
    <<: *service
    build: { context: ., dockerfile: Dockerfile.api }
    environment:
      <<: *environment
      LORAWORKS_INFERENCE_URL: http://inference:8001
      LORAWORKS_VLLM_URL:
      LORAWORKS_VLLM_API_KEY:
      LORAWORKS_VLLM_ADAPTERS: ${LORAWORKS_VLLM_ADAPTERS:-/storage/vllm-adapters}
      LORAWORKS_MAX_UPLOAD_BYTES:
      LORAWORKS_WEBHOOK_URLS:
      LORAWORKS_WEBHOOK_SECRET:
    ports:
      - ${LORAWORKS_PORT:-8000}:8000
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/readyz', timeout=8)"]
      interval: 10s
      timeout: 10s
      start_period: 30s

  worker:
    <<: *service
    build: { context: ., dockerfile: Dockerfile.worker, args: { DEVICE: cpu } }
    environment:
      <<: *environment
      LORAWORKS_DEVICE_MEMORY:
      LORAWORKS_HARNESS_TASKS:
      MLFLOW_TRACKING_URI:
      MLFLOW_TRACKING_USERNAME:
      MLFLOW_TRACKING_PASSWORD:
      MLFLOW_TRACKING_TOKEN:
      MLFLOW_TRACKING_INSECURE_TLS:
      MLFLOW_EXPERIMENT_ID:
      MLFLOW_EXPERIMENT_NAME:
      NCCL_DEBUG:
      NCCL_P2P_DISABLE:
      WANDB_API_KEY:
      WANDB_BASE_URL:
      WANDB_ENTITY:
      WANDB_MODE:
      WANDB_PROJECT:
      WANDB_RUN_GROUP:
      WANDB_JOB_TYPE:
      WANDB_TAGS:
      WANDB_NOTES:
    stop_grace_period: 35s
    shm_size: 1gb
    healthcheck:
      # A worker touches this file each time that it reports to the database.
      test: [CMD-SHELL, "find .loraworks/worker.alive -mmin -2 | grep -q ."]
      interval: 30s
      start_period: 60s

  # It holds no model until someone chats.
  inference:
    <<: *service
    build: { context: ., dockerfile: Dockerfile.worker, args: { DEVICE: cpu } }
    command: [inference, --host, 0.0.0.0]
    environment:
      <<: *environment
      LORAWORKS_INFERENCE_IDLE_SECONDS:
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8001/healthz', timeout=8)"]
      interval: 10s
      timeout: 10s
      start_period: 30s

volumes:
  database:
  storage:
  models:
