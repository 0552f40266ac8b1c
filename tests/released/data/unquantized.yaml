schema: 1
model: dense-canary
launch: llama-server
flags: -fa on -c 512 -t 1
environment:
  OMP_NUM_THREADS: 1
  GGML_SITE_LABEL: rack seven
