#!/usr/bin/env bash
# Installs the last commit as a wheel and from a git URL. Then, outside the checkout and with the install folder
# read-only, it trains distilgpt2 in int8 and merges. The dependencies are those of .venv.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD python=$PWD/.venv/bin/python work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT
cd "$work"
git clone -q "$root" clone
"$python" -m pip wheel -q --no-deps ./clone
cp clone/recipes/data/sayings.txt .

for source in ./lorakit-*.whl "git+file://$work/clone"; do
  site=$(mktemp -d -p "$work")
  "$python" -m pip install -q --no-deps --target "$site" "$source"
  chmod -R a-w "$site"
  touch "$site.installed"
  export PYTHONPATH=$site LORAKIT_CACHE=$site.cache
  "$python" -c "import lorakit, sys; assert lorakit.__file__.startswith(sys.argv[1])" "$site"
  "$python" -m lorakit fit sayings.txt --model.name distilbert/distilgpt2 --model.quantize int8 \
    --train.max_steps 3 --output "$site.adapter" 2>&1 | tee "$site.log"
  grep -q "integer kernel" "$site.log"
  "$python" -m lorakit merge "$site.adapter"
  test -z "$(find "$site" -newer "$site.installed")"  # root could write there all the same.
done
