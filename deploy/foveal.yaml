model: HuggingFaceTB/SmolVLM-256M-Instruct
root-path: /foveal
disable-access-log-for-endpoints: /health,/metrics,/render/markdown
mm-processor-kwargs:  # the most that a request may ask for
  size: {longest_edge: 1024}
