# From the repository's root, with a config and its data in ./workspace:
#   PACKTRAIN_CONFIG=config.yml docker compose --file docker/compose.yml up --build
services:
  packtrain:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    environment: [PACKTRAIN_CONFIG, PUBLIC_KEY, JUPYTER_TOKEN, HF_TOKEN, WANDB_API_KEY]
    volumes: ["../workspace:/workspace"]
    ports: ["127.0.0.1:2222:22", "127.0.0.1:8888:8888"]
    shm_size: 8gb
    # This allows enough time to save a large checkpoint.
    stop_grace_period: 15m
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
