services:
  db:
    image: postgres
    runtime: cryptvmm-oci
    volumes: ["rows:/var/lib/postgresql/data"]
    networks: [back]
    stop_signal: SIGINT
    stop_grace_period: 10m
    healthcheck:
      test: ["CMD", "psql", "-h", "localhost", "-c", "select"]
      interval: 10s
      timeout: 5m
      retries: 100
  web:
    image: nginx
    runtime: cryptvmm-oci
    ports: ["8080:80"]
    networks: [back]
    stop_grace_period: 10m
    depends_on:
      db: {condition: service_healthy}
volumes:
  rows:
networks:
  back:
