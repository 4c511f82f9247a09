# Build it in the root of a clone:  docker build -f deploy/Dockerfile -t llmft .
# Then, beside a recipe:            docker run --gpus all --ipc host --stop-timeout 300 -v "$PWD":/job llmft
FROM python:3.11-slim

# Triton compiles a launcher for each kernel, for which it needs a C compiler. torch's wheel brings CUDA itself.
RUN apt-get update && apt-get install -y --no-install-recommends build-essential && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /source/
COPY llmft /source/llmft
COPY recipes /source/recipes
COPY scripts/train.slurm /source/scripts/train.slurm
RUN pip install --no-cache-dir "/source[qlora,vision,s3]"

# The caches lie in the mounted folder, so that a restart neither downloads nor tokenises again.
WORKDIR /job
ENV HF_HOME=/job/.cache/huggingface LLMFT_CACHE=/job/.cache/llmft
ENTRYPOINT ["llmft"]
CMD ["train", "recipe.yaml", "autoresume=true"]
