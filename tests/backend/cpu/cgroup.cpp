#include "io/files.hpp"

BOOST_FIXTURE_TEST_SUITE(cgroups, files::Folder)

namespace cpu = hx::detail::cpu;

cpu::CgroupLimits limits_of(const files::Folder& root, const std::string& groups,
                            const hx::Metadata& settings) {
  std::filesystem::create_directories(root.folder / "proc/self");
  root.put(groups, "proc/self/cgroup");
  for (const auto& [name, text] : settings) {
    const files::Path path = files::Path("sys/fs/cgroup") / name;
    std::filesystem::create_directories(root.folder / path.parent_path());
    root.put(text + "\n", path.string());
  }
  return cpu::read_cgroup_limits(root.folder.string());
}

BOOST_AUTO_TEST_CASE(version_2_takes_the_tightest_of_a_group_and_its_parents) {
  const auto limits = limits_of(*this, "0::/slurm/job:7/step\n",
                                {{"slurm/job:7/step/memory.max", "max"},
                                 {"slurm/job:7/step/cpu.max", "max 100000"},
                                 {"slurm/job:7/memory.max", "4294967296"},
                                 {"slurm/job:7/cpu.max", "125000 50000"},
                                 {"slurm/memory.max", "8589934592"},
                                 {"other/memory.max", "1"}});
  BOOST_TEST(limits.bytes == 4294967296.0);
  BOOST_TEST(limits.cpus == 2.5);
}

BOOST_AUTO_TEST_CASE(version_1_in_a_container_that_sees_its_group_at_the_top) {
  const auto limits = limits_of(*this, "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n",
                                {{"memory/memory.limit_in_bytes", "1000000"},
                                 {"cpu,cpuacct/cpu.cfs_quota_us", "50000"},
                                 {"cpu,cpuacct/cpu.cfs_period_us", "100000"}});
  BOOST_TEST(limits.bytes == 1e6);
  BOOST_TEST(limits.cpus == 0.5);
}

BOOST_AUTO_TEST_CASE(no_limit_is_infinite) {
  BOOST_TEST(std::isinf(cpu::read_cgroup_limits(folder.string()).bytes));
  BOOST_TEST(
      std::isinf(limits_of(*this, "5:cpu:/\n",
                           {{"cpu/cpu.cfs_quota_us", "-1"}, {"cpu/cpu.cfs_period_us", "100000"}})
                     .cpus));
}

BOOST_AUTO_TEST_CASE(memory_and_threads_follow_the_limits) {
  BOOST_TEST(cpu::usable_memory({.bytes = 1e6}) == 1'000'000U);
  BOOST_TEST(hx::EigenCpu::total_memory() == cpu::usable_memory(cpu::cgroup_limits()));
  BOOST_TEST(cpu::usable_cores(64, {.cpus = 2.5}) == 3);
  BOOST_TEST(cpu::usable_cores(64, {.cpus = 0.1}) == 1);
  BOOST_TEST(cpu::usable_cores(4, {}) == 4);
}

BOOST_AUTO_TEST_SUITE_END()
