#!/usr/bin/env bash
# Builds the sdist and the wheel, then installs the wheel, and this repository by its git URL, outside the checkout.
# Each installation borrows torch and transformers from the given Python, and must train with the native CPU kernels.
# Its `fusewire run` must patch a script that does not import fusewire.
set -euo pipefail
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$python" -m build --outdir "$work/dist" "$root" >"$work/build.log" 2>&1 || { cat "$work/build.log"; exit 1; }
ls "$work/dist"
libraries='import sysconfig; print(sysconfig.get_path("purelib"))'
cd "$work"
cat >train.py <<'SCRIPT'
import accelerate, torch, transformers

config = transformers.LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
model = accelerate.Accelerator(cpu=True).prepare(transformers.LlamaForCausalLM(config))
ids = torch.tensor([[5, 6, 7, 8], [5, 6, 0, 0]])
for _ in range(2):
    model(ids, attention_mask=ids != 0, labels=ids.masked_fill(ids == 0, -100)).loss.backward()
SCRIPT
for source in "$work"/dist/*.whl "git+file://$root"; do
    "$python" -m venv --clear environment
    environment/bin/pip install --quiet --no-deps "$source"
    # A path in a .pth file comes after the environment's own packages, and its editable installs are not run.
    "$python" -c "$libraries" >"$(environment/bin/python -c "$libraries")/borrowed.pth"
    environment/bin/python -c 'import sys, fusewire; assert fusewire.__file__.startswith(sys.prefix)'
    environment/bin/fusewire compare --device cpu --steps 4 | tee compare.log
    grep -q "the cpu back end" compare.log
    environment/bin/fusewire run environment/bin/python train.py 2>&1 | tee run.log
    grep -q "Padding: dropped" run.log
done
