// The parts of the CUDA test program. Each runs by its name: see main.cpp.
#pragma once

namespace fastdp::test {

void test_kernels();
void test_training();
void test_stream_order();
// These need the simulation's faults.
void test_stream_waits();
void test_failures();
void test_lifetimes();

}  // namespace fastdp::test
