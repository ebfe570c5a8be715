#include "eval/doctor/doctor.h"

#include <gmock/gmock.h>

#include "base/error.h"
#include "support/forwarding_device.h"

namespace tidepool::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class FaultyDevice : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;

  void mix_experts(const ExpertsArgs& args) override {
    ExpertsArgs all_but_last = args;
    all_but_last.rows -= args.rows == 20 ? 1 : 0;
    inner().mix_experts(all_but_last);
  }
  void accept_delta(const AcceptDeltaArgs& /*args*/) override {}
  void top_tokens(const TopTokensArgs& /*args*/) override { fail("an illegal instruction"); }
};

TEST(Doctor, NamesEachKernelThatIsWrongAndNoOther) {
  std::vector<doctor::Check> checks;
  doctor::add_dense_checks(checks);
  std::erase_if(checks, [](const doctor::Check& check) { return check.op == "products"; });
  FaultyDevice faulty(open_device({.threads = 2}));
  std::vector<std::string> failures;
  for (const doctor::Verdict& verdict : doctor::compare(checks, faulty, *open_device({.threads = 2})))
    failures.insert(failures.end(), verdict.failures.begin(), verdict.failures.end());
  EXPECT_THAT(failures, ElementsAre(HasSubstr("20 rows, 0 slots"), HasSubstr("20 rows, 5 slots"), HasSubstr("decode"),
                                    "the likeliest tokens: an illegal instruction"));
}

}  // namespace
}  // namespace tidepool::testing
