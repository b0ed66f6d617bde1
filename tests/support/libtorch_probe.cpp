// `probe save DIR` writes one archive of each kind that C++ can; `probe load KIND FILE` prints a tensor of one.
#include <torch/torch.h>

#include <fstream>
#include <iostream>

int main(int, char** argv) {
  torch::manual_seed(std::string(argv[1]) == "save" ? 1 : 2);
  torch::nn::Linear module(3, 2);
  torch::optim::Adam optimizer(module->parameters());
  torch::Tensor tensor = torch::rand({4});
  std::vector<torch::Tensor> list{torch::rand({2}), torch::rand({3})};

  if (std::string(argv[1]) == "save") {
    const std::string folder = argv[2];
    module(torch::ones({3})).sum().backward();
    optimizer.step();
    torch::save(module, folder + "/module");
    torch::save(optimizer, folder + "/optimizer");
    torch::save(tensor, folder + "/tensor");
    torch::save(list, folder + "/vector");
    const auto bytes = torch::pickle_save(tensor);
    std::ofstream(folder + "/pickle", std::ios::binary).write(bytes.data(), bytes.size());
    return 0;
  }

  const std::string kind = argv[2], file = argv[3];
  try {
    if (kind == "module") {
      torch::load(module, file);
      tensor = module->weight;
    } else if (kind == "optimizer") {
      torch::load(optimizer, file);
      const auto& state = optimizer.state().at(module->weight.unsafeGetTensorImpl());
      tensor = static_cast<torch::optim::AdamParamState&>(*state).exp_avg();
    } else if (kind == "tensor") {
      torch::load(tensor, file);
    } else if (kind == "vector") {
      list.clear();
      torch::load(list, file);
      tensor = torch::cat(list);
    } else {
      std::ifstream stream(file, std::ios::binary);
      tensor = torch::pickle_load(std::vector<char>(std::istreambuf_iterator<char>(stream), {})).toTensor();
    }
  } catch (const c10::Error& error) {
    std::cerr << error.what_without_backtrace();
    return 1;
  }
  std::cout << tensor;
}
