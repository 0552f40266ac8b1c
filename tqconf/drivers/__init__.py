"""What stands between a case and a subject: pages, batches, graphs and seeded inputs."""
