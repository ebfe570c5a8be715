# shellcheck shell=bash
eval "$(tidepool completion bash)"
