#pragma once

#include "model/families/blocks.h"

// What sets each family apart: how a layer is read, and for some what else the whole model has.
namespace tidepool {

Layer read_llama_layer(const Reader& reader, int hidden);
Layer read_mistral_layer(const Reader& reader, int hidden);
Layer read_smollm3_layer(const Reader& reader, int hidden);
Layer read_phi3_layer(const Reader& reader, int hidden);
Layer read_granite_layer(const Reader& reader, int hidden);
void finish_granite(const Reader& reader, Model& model);

int read_qwen_window(const Reader& reader);
Layer read_qwen2_layer(const Reader& reader, int hidden);
Layer read_qwen3_layer(const Reader& reader, int hidden);
Layer read_qwen35_layer(const Reader& reader, int hidden);

Layer read_gemma_layer(const Reader& reader, int hidden);
Layer read_gemma2_layer(const Reader& reader, int hidden);
Layer read_gemma3_layer(const Reader& reader, int hidden);
Layer read_gemma4_layer(const Reader& reader, int hidden);
void finish_gemma(const Reader& reader, Model& model);

Layer read_laguna_layer(const Reader& reader, int hidden);

Layer read_phi2_layer(const Reader& reader, int hidden);
Layer read_stablelm_layer(const Reader& reader, int hidden);

}  // namespace tidepool
