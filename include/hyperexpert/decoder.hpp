#pragma once

// Real language models from Hugging Face folders: load, run, train and save. Like io.hpp, which it
// includes, it needs nlohmann/json.

#include "hyperexpert/io.hpp"
#include "hyperexpert/models/own_text.hpp"
#include "hyperexpert/pretrained/adapter_folder.hpp"
#include "hyperexpert/pretrained/examples.hpp"
#include "hyperexpert/pretrained/load_decoder.hpp"
#include "hyperexpert/pretrained/save_decoder.hpp"
#include "hyperexpert/pretrained/token_ids.hpp"
