// The yardstick for compile time: one Eigen matrix product.

#include <Eigen/Core>
#include <iostream>

int main(int argc, char** /*argv*/) {
  const Eigen::MatrixXf a = Eigen::MatrixXf::Random(argc, argc);
  const Eigen::MatrixXf product = a * a;
  std::cout << product.sum() << '\n';
}
