# vLLM with specflow's plug-in. The same image runs pipeline=maintain: see cronjob.yaml.
# Build it from the repository's root. It expects the target in /my-model, published drafts in
# /drafts, and SPECFLOW_TOKEN.
ARG VLLM_VERSION=0.36.0
FROM vllm/vllm-openai:v${VLLM_VERSION}
ARG VLLM_VERSION
COPY pyproject.toml README.md LICENSE /opt/specflow/
COPY conf /opt/specflow/conf
COPY pipelines /opt/specflow/pipelines
COPY specflow /opt/specflow/specflow
RUN python3 -m pip install --no-cache-dir /opt/specflow "vllm==${VLLM_VERSION}"
ENV VLLM_PLUGINS=specflow
ENTRYPOINT ["vllm", "serve", "/my-model", \
  "--speculative-config", "{\"method\": \"eagle3\", \"model\": \"/drafts/current\", \"num_speculative_tokens\": 3}"]
