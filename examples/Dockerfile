# From the root of this repository:
#   docker build -f examples/Dockerfile --build-arg IMAGE=vllm/vllm-openai:v0.35.0 -t localhost/vllm-tqconf:1 .
#   docker run --rm --gpus all --ipc host localhost/vllm-tqconf:1 -m sm120
ARG IMAGE=vllm/vllm-openai:v0.35.0
FROM ${IMAGE}

COPY . /tqconf
# The script's first start installs the suite, from wheels/ if `make wheels` has filled it.
RUN PIP_NO_CACHE_DIR=1 /tqconf/tools/run-in-image.sh --version

# This replaces the image's entry point. If that patches vLLM, give its command as `docker run -e TQCONF_PATCH=...`.
ENTRYPOINT ["/tqconf/tools/run-in-image.sh"]
CMD ["-m", "sm120"]
