schema: 1
model: dense-canary
launch: llama-server
flags: >-
  -ctk q4_0 -ctv q4_0 -fa on -c 200 -t 1
environment:
  OMP_NUM_THREADS: 1
