# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
# Every worker sees every GPU. They share them out through the database, one job to a GPU.
services:
  worker: &gpu
    image: loraworks-worker-cuda # a name of its own, or an image built for the CPU would be used
    build: { args: { DEVICE: cuda } }
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
  inference:
    <<: *gpu
    image: loraworks-inference-cuda
