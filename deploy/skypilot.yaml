# Trains on a spot machine, and goes on from the last checkpoint on the next one.
# In the root of a clone that also holds recipe.yaml and the data, run:
#   sky jobs launch deploy/skypilot.yaml --env SAVE_FOLDER=s3://my-bucket/my-run
name: llmft
workdir: .

resources:
  accelerators: H100:8
  use_spot: true

envs:
  SAVE_FOLDER: null    # required, since the machine's own disk goes with it

setup: |
  uv venv --python 3.11 --allow-existing ~/llmft-env
  uv pip install --python ~/llmft-env ".[s3]"

run: |
  source ~/llmft-env/bin/activate
  llmft train recipe.yaml save_folder="$SAVE_FOLDER" autoresume=true
