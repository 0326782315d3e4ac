# docker compose -f docker/compose.yaml up cpu    (or gpu)
# MODELS names the repository, as an absolute path. The default is the demo's.
x-server: &server
  volumes:
    - ${MODELS:-../model_repository}:/models:ro
  # Triton has no authentication, so only this machine may connect.
  ports:
    - 127.0.0.1:8000:8000
    - 127.0.0.1:8001:8001
    - 127.0.0.1:8002:8002
  shm_size: 1gb
  # Triton gives requests 30 seconds to finish.
  stop_grace_period: 40s
  restart: unless-stopped

services:
  cpu:
    <<: *server
    image: triton-rustops:cpu
    build: { context: .., dockerfile: docker/Dockerfile, target: cpu }
  gpu:
    <<: *server
    profiles: [gpu]
    image: triton-rustops:gpu
    build: { context: .., dockerfile: docker/Dockerfile, target: gpu }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]
