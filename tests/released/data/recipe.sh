#!/bin/sh
export OMP_NUM_THREADS=1
vllm serve Lorbus/Qwen3.6-27B-int4-AutoRound \
  --kv-cache-dtype turboquant_4bit_nc --max-model-len 100000 --quantization auto_round \
  --speculative-config '{"method":"mtp","num_speculative_tokens":3}'
