// The head's operators as a program sees them. A binding defines the kernels and then includes this file.
#pragma once

#include "head_binding.h"

using plsc::DataType;
using plsc::Shape;

#define PLSC_SHAPES(...)                                                                            \
  SetInferShapeFn([](const std::vector<Shape>& in, const std::vector<std::vector<Shape>>&,          \
                     const std::vector<paddle::any>& attributes) -> std::vector<Shape> {            \
    [[maybe_unused]] auto number = [&](int i) { return paddle::any_cast<int64_t>(attributes[i]); }; \
    return {__VA_ARGS__};                                                                           \
  })
#define PLSC_DTYPES(...)                                                                      \
  SetInferDtypeFn([](const std::vector<DataType>&, const std::vector<std::vector<DataType>>&, \
                     const std::vector<paddle::any>&) -> std::vector<DataType> { return {__VA_ARGS__}; })

// Fills Table, in place, with a shard's centres from the stream Key, or with zeros if there is none.
PD_BUILD_OP(plsc_start_values)
    .Inputs({"Table", paddle::Optional("Key")})
    .Outputs({"TableOut"})
    .Attrs({"first_class: int64_t"})
    .SetInplaceMap({{"Table", "TableOut"}})
    .SetKernelFn(PD_KERNEL(plsc::start_values));

// The rows to use, and each label's place among them or -1. With `aside`, a GPU draws them on a stream of its
// own, and they may be read only behind plsc_join.
PD_BUILD_OP(plsc_sample)
    .Inputs({"Labels", "Key"})
    .Outputs({"Index", "Target"})
    .Attrs({"first_class: int64_t", "classes: int64_t", "quota: int64_t", "aside: bool"})
    .SetKernelFn(PD_KERNEL(plsc::sample))
    .PLSC_SHAPES(Shape{(0 <= in[0][0] && in[0][0] <= number(2)) || number(2) == number(1) ? number(2) : -1}, in[0])
    .PLSC_DTYPES(DataType::INT64, DataType::INT64);

// The first sweep, over the rows Index of Table (caught up if it is lazy), or over all of Table.
// Statistics [2, batch] are the negatives' log-sum-exp and the target's cosine, and Directions
// [2, batch, dim] their gradients by the feature. Cache is for the second sweep.
PD_BUILD_OP(plsc_softmax)
    .Inputs({"Features", "Target", "Table", paddle::Optional("Index"), paddle::Optional("Velocity"),
             paddle::Optional("LastStep"), paddle::Optional("Products")})
    .Outputs({"Statistics", "Directions", "Cache"})
    .Attrs({PLSC_SOFTMAX_ATTRIBUTES})
    .SetKernelFn(PD_KERNEL(plsc::softmax))
    .PLSC_SHAPES(Shape{2, in[0][0]}, Shape{2, in[0][0], in[0][1]}, Shape{-1})
    .PLSC_DTYPES(DataType::FLOAT32, DataType::FLOAT32, DataType::FLOAT32);

// Statistics [ranks, 2, batch] and Margins [2, 1 or batch] -> each image's loss, and its derivatives by
// the statistics of rank `own`.
PD_BUILD_OP(plsc_margin_loss)
    .Inputs({"Statistics", "Margins"})
    .Outputs({"Losses", "Slopes"})
    .Attrs({"own: int64_t", "m1: float", "scale: float"})
    .SetKernelFn(PD_KERNEL(plsc::margin_loss))
    .PLSC_SHAPES(Shape{in[0][2]}, Shape{2, in[0][2]})
    .PLSC_DTYPES(DataType::FLOAT32, DataType::FLOAT32);

// The second sweep where others need the gradient itself: that of the gathered float32 Rows.
PD_BUILD_OP(plsc_by_rows)
    .Inputs({"Features", "Target", "Rows", "Statistics", "ByStatistics", "Cache"})
    .Outputs({"ByRows"})
    .Attrs({PLSC_SOFTMAX_ATTRIBUTES})
    .SetKernelFn(PD_KERNEL(plsc::row_gradient))
    .PLSC_SHAPES(in[2])
    .PLSC_DTYPES(DataType::FLOAT32);

// The second sweep with the momentum step, in place. For a lazy table it first refreshes the rows Stale,
// and it leaves advancing Products and Steps to the program (see passes/history.py).
PD_BUILD_OP(plsc_update)
    .Inputs({"Table", paddle::Optional("Velocity"), paddle::Optional("LastStep"), paddle::Optional("Products"),
             paddle::Optional("Steps"), paddle::Optional("Stale"), "Index", "Features", "Target", "Statistics",
             "ByStatistics", "Cache", "LearningRate", paddle::Optional("Keep"), "RoundingKey"})
    .Outputs({"TableOut", paddle::Optional("VelocityOut"), paddle::Optional("LastStepOut")})
    .Attrs({PLSC_SOFTMAX_ATTRIBUTES, "mu: float", "l2: float", "nesterov: bool"})
    .SetInplaceMap({{"Table", "TableOut"},
                    {paddle::Optional("Velocity"), paddle::Optional("VelocityOut")},
                    {paddle::Optional("LastStep"), paddle::Optional("LastStepOut")}})
    .SetKernelFn(PD_KERNEL(plsc::update));
