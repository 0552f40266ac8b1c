# From the root of this repository:
#   docker build -f examples/Dockerfile --build-arg IMAGE=my-vllm -t my-vllm-tqconf .
#   docker run --rm --gpus all -e TQCONF_PATCH='python3 -m vllm._genesis.patches.apply_all' my-vllm-tqconf -m sm120
ARG IMAGE=vllm/vllm-openai:v0.35.0
FROM ${IMAGE}

COPY . /tqconf
RUN python3 -m pip install --no-cache-dir /tqconf

# This replaces the image's entry point, so its patch step goes into TQCONF_PATCH, and runs at each start.
ENTRYPOINT ["/tqconf/tools/run-in-image.sh"]
CMD ["-m", "sm120"]
