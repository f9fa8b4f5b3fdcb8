#pragma once

#include <any>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "hyperexpert/nn/layer.hpp"

namespace hyperexpert::detail {

/// Owns a layer of any type that maps X to Y, and is itself a module with that layer's members.
template <class B, class T>
class AnyStudent : MoveOnly {
  using Value = Variable<B, T>;

 public:
  template <class S>
  explicit AnyStudent(std::shared_ptr<S> student)
      : forward_(
            [student](Recorder<B>& tape, const Value& x) { return student->forward(tape, x); }),
        student_(student) {
    for_each_leaf(std::as_const(*student),
                  [this](const Path& path, const auto& leaf) { this->keep(path.str(), leaf); });
  }

  /// Null if it is of another type.
  template <class S>
  S* as() const {
    const auto* student = std::any_cast<std::shared_ptr<S>>(&student_);
    return student != nullptr ? student->get() : nullptr;
  }

  Value operator()(Recorder<B>& tape, const Value& x) const {
    const Value y = forward_(tape, x);
    require(y.shape() == x.shape(), "the student maps x of shape ", x.shape(), " to ", y.shape(),
            ", but y has the shape of x");
    return y;
  }

  void visit(auto&& member) const {
    for (const auto& entry : members_) {
      if (const auto* parameter = std::get_if<0>(&entry.second)) member(entry.first, *parameter);
      if (const auto* tensor = std::get_if<1>(&entry.second)) member(entry.first, *tensor);
      if (const auto* tensor = std::get_if<2>(&entry.second)) member(entry.first, *tensor);
      if (const auto* stream = std::get_if<3>(&entry.second)) member(entry.first, **stream);
    }
  }

 private:
  using Member =
      std::variant<Parameter<B, T>, Tensor<B, T>, Tensor<B, Wide<T>>, const DropoutStream*>;

  template <class Leaf>
  void keep(const std::string& name, const Leaf& leaf) {
    if constexpr (std::same_as<Leaf, Parameter<B, T>>) {
      members_.emplace_back(name, Member(std::in_place_index<0>, leaf));
    } else if constexpr (std::same_as<Leaf, Tensor<B, T>>) {
      members_.emplace_back(name, Member(std::in_place_index<1>, leaf));
    } else if constexpr (std::same_as<Leaf, Tensor<B, Wide<T>>>) {
      members_.emplace_back(name, Member(std::in_place_index<2>, leaf));
    } else {
      static_assert(
          std::same_as<Leaf, DropoutStream>,
          "a student's parameters and tensors must have the model's back end and scalar type");
      members_.emplace_back(name, Member(std::in_place_index<3>, &leaf));
    }
  }

  std::function<Value(Recorder<B>&, const Value&)> forward_;
  std::any student_;
  std::vector<std::pair<std::string, Member>> members_;
};

}  // namespace hyperexpert::detail
