# A vLLM server whose draft `specflow swap` can replace. Build it from the repository's root.
# It expects the target in /my-model, and published drafts in /drafts.
ARG VLLM_VERSION=0.36.0
FROM vllm/vllm-openai:v${VLLM_VERSION}
COPY specflow/engines/workers/specflow_swap.py /opt/specflow/
ENV PYTHONPATH=/opt/specflow
# The development endpoints must never face untrusted clients. The server has to listen on the
# container's own interface, so publish its port on loopback only: -p 127.0.0.1:8000:8000.
ENV VLLM_SERVER_DEV_MODE=1
ENTRYPOINT ["vllm", "serve", "/my-model", \
  "--speculative-config", "{\"method\": \"eagle3\", \"model\": \"/drafts/first\", \"num_speculative_tokens\": 3}", \
  "--worker-extension-cls", "specflow_swap.DraftSwap", \
  "--weight-transfer-config", "{\"backend\": \"specflow\"}"]
