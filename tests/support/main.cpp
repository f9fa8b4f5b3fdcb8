#define BOOST_TEST_MODULE hyperexpert
#include <boost/test/unit_test.hpp>
